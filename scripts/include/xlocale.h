/* Some server builds include xlocale.h, which current glibc no longer has. */
#include <locale.h>
